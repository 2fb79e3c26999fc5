"""What all layers share: types, tables, argument checks and small tensor helpers."""
