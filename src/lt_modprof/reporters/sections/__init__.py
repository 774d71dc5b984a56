"""What is said of a profile and of a comparison, as frozen data with no layout.

A report is a tuple of sections, and a section is a tuple of blocks (blocks.py). A renderer of documents
only has to draw each kind of block. The page draws pictures too, so it takes the figures behind the blocks.
"""
