"""`llmgw run`: pull, observe, plan, apply, for years.

The controller keeps no plan. At every change it plans anew and begins the steps that wait for nothing; the rest come up
again when their turn has come. So a newer commit supersedes whatever has not begun, a slow step holds up only what
depends on it, and a loop that dies loses nothing.
"""
