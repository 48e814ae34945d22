"""`make site`: Sphinx's settings, and what it needs to show the pages as GitHub shows them."""
