# muster's settings. config/default.yaml lists them all.
apiVersion: muster.dev/v1
kind: Configuration
