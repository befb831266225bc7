# On a tag such as v0.1.0: pushes the image, and publishes the binary, the manifests and the chart.
# It needs the variable IMAGE (REGISTRY/PATH) and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
jobs:
  release:
    runs-on: ubuntu-24.04
    env:
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Check the tag
        run: |
          : "${IMAGE:?set the repository variable IMAGE}"
          version=${GITHUB_REF_NAME#v}
          grep --fixed-strings --line-regexp "version = \"$version\"" Cargo.toml
          echo "VERSION=$version" >>"$GITHUB_ENV"

      - name: Build the image
        run: |
          docker build --tag "$IMAGE:$VERSION" .
          docker run --rm --read-only "$IMAGE:$VERSION" --version

      - name: Build the files
        run: |
          mkdir dist
          rustup toolchain install 1.95 --profile minimal
          cargo +1.95 build --release --locked
          tar --create --gzip --file "dist/muster-$VERSION-linux-amd64.tar.gz" LICENSE -C target/release muster
          kubectl kustomize manifests/base | sed "s|image: muster:|image: $IMAGE:|" >dist/muster.yaml
          sed --in-place "s|repository: muster$|repository: $IMAGE|" manifests/chart/values.yaml
          helm package manifests/chart --destination dist
          (cd dist && sha256sum muster* >SHA256SUMS)

      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker push "$IMAGE:$VERSION"
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
