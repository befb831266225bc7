FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --no-default-features \
 && install -D --strip target/release/muster /image/muster \
 && ldd /image/muster | grep -o '/[^ ]*' | xargs -I{} install -D {} /image{} \
 && cp LICENSE /image/

# Only the binary and the libraries that it loads: no shell, and no package manager.
FROM scratch
COPY --from=build /image /
# A number, so that the kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["/muster"]
CMD ["run"]
