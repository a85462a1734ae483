"""Evaluator params: their models, the three question types, file loading and the starter packs."""
