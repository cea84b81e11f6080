# The settings that a new container volume starts with. The port speaks plain HTTP, so publish it
# on the host's loopback only: -p 127.0.0.1:8787:8787
host: 0.0.0.0
behind_proxy: true
public_url: http://127.0.0.1:8787
allowed_hosts: [backstay]   # the container's name, for bots on the same Docker network
