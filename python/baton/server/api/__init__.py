"""Request and reply formats, and the HTTP routes that speak them."""
