def can_ship(in_stock, ordered):
    """Whether there is enough for an order."""
    return in_stock > ordered
