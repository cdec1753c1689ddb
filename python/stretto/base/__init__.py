"""What every other part uses: errors, logging, files, devices and statistics. It imports none of them."""
