"""What a second pass knows of a row: `light` features that need no model, and `vectors` that come from one."""
