"""From rendered scripts to the disk: drift, manifests, and writing all or nothing."""
