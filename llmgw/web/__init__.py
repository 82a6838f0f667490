"""The fleet page: its data, and the HTML that draws it. The terminal draws the same data."""
