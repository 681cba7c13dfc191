"""Has an own kernel compute an operand itself, in place of the generated kernel before it."""
