"""The public checkpoint functions. They import torch only for a torch object or a torch result."""
