"""The three witnesses, and the bundle that holds what they learnt."""
