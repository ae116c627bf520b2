"""Who may call a listener: keys, TLS and browsers' origins."""
