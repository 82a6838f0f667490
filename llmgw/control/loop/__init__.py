"""The controller, `llmgw run`: it fetches the config, observes the fleet, plans and applies, continuously.

The controller keeps no plan. At every change it plans again and begins the steps that depend on no other step. The
remaining steps appear again in later plans. So a newer commit supersedes whatever has not begun, a slow step delays
only the steps that depend on it, and a controller that dies loses nothing.
"""
