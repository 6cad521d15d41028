"""RabbitMQ: oslo.messaging carries the calls, and kombu reads the broadcasts."""
