"""What every layer needs: errors, sizes, whole-file writes and the import hook."""
