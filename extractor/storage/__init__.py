"""All SQL, and the LangGraph store. Other packages go through `Catalog.read` and `Catalog.write`."""
