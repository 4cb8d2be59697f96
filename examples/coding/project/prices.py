def discounted(cents, percent):
    """The price after a discount, rounded down."""
    return cents * percent // 100
