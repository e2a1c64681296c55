"""Tables of mixed types."""

from jaxem.families.product.family import Product

__all__ = ["Product"]
