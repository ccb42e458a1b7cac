"""File formats, each with a function that opens it and one that writes it. `catalog` lists them."""
