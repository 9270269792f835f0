"""To be deleted once the manager calls `Catalog.republish`."""

from extractor.storage.catalog import Catalog

republish_all = Catalog.republish
mend_emptied_store = Catalog._refill_emptied_store  # noqa
