"""libvirt domains: their XML, their disks, and the guests that run in them."""
