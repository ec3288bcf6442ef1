"""The Metal back end. The op library checks and plans each call, and this package launches it."""
