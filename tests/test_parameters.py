"""Every parameter of every environment either changes some trajectory or is refused."""
