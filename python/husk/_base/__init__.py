"""What every layer needs: the extension, the schema, and facts about Python and PyTorch."""
