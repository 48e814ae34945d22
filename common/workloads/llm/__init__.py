"""All that only language models need: records, tokens, packing, the model and its loss."""
