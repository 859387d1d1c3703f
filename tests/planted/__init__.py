"""Faults that are planted in realistic ops, to measure `opdock check`. `scripts/measure-check` runs them."""
