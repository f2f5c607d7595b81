"""What every part uses: limits, progress bars, safe writing, tables and workers."""
