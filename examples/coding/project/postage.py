def parcels(items, per_parcel):
    """How many parcels an order needs."""
    return items // per_parcel
