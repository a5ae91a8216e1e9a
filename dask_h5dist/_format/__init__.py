"""What files hold and how selections map onto them: pure arithmetic, no I/O."""
