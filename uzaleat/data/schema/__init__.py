"""From rows to records: finds which columns hold the text, the dialogue or the options."""
