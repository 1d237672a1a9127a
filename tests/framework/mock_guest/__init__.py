"""A vhost-user front end and virtio drivers, written from the specifications: a VM without a VM."""
