"""Ways 4 and 5: one small file for each family of objects. Importing this package registers them all."""
