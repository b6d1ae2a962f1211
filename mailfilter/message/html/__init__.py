"""Extraction of the visible content of an HTML part or an SVG document.

page.py is the entry point. It calls tree.py to parse the markup, visibility.py to remove hidden content, and links.py
to find the links. visibility.py visits only the elements that candidates.py selects, and gets their computed styles
from cascade.py, which uses sheets.py for style sheets, and styles.py and values.py to interpret CSS.
"""
