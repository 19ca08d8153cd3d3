"""The parts of the parser. `syntax` makes a tree of the text, and `builder` a graph of the tree."""
