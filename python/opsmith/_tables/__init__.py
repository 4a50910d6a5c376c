"""The embedding tables of a model, whichever module holds them, as rows to be served."""
