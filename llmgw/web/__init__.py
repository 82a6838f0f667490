"""The fleet as a picture: its data, and the page that draws it. The terminal draws the same data."""
