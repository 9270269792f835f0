"""Moving records between dbs, and taking in episodes from elsewhere."""
