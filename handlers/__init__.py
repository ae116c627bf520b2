"""Example handlers, with the code that trains, packs and calls them."""
