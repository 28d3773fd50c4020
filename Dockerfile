FROM rust:1.100-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/source/target,sharing=locked \
    cargo install --locked --profile dist --path crates/tidegate-server --root /built && mkdir /built/data

# A C library and certificate authorities, with no shell.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /built/bin/tidegate /usr/local/bin/tidegate
COPY --from=build /source/LICENSE /usr/share/doc/tidegate/LICENSE
# A new volume takes its owner from this directory.
COPY --from=build --chown=65532:65532 /built/data /var/lib/tidegate
# Kubernetes can verify runAsNonRoot only for a numeric user id.
USER 65532:65532
# The server reads tidegate.yaml from here, or else uses its built-in rules.
WORKDIR /etc/tidegate
ENV TIDEGATE_LISTEN=0.0.0.0:8080
ENV TIDEGATE_DATA_DIR=/var/lib/tidegate
VOLUME /var/lib/tidegate
EXPOSE 8080
HEALTHCHECK --interval=10s --start-period=30s CMD ["tidegate", "health"]
ENTRYPOINT ["tidegate"]
CMD ["serve"]
