"""Plans with guests: a fleet runs fio on its vhost-user disks."""
