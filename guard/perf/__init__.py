"""What guarding costs on this hardware."""
