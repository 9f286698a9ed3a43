"""IoTDB's client protocol: one connection, its calls, and what the replies mean."""
