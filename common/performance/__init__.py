"""Measuring a run: its speed, its memory, and where its time goes. It takes plain numbers."""
