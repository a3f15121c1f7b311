"""Start-up checks in each worker. They find the layers on which an adapter would be wrong."""
