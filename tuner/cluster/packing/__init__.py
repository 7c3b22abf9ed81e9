"""How many trials share a card. Nothing here needs Ray, a GPU or a clock."""
