FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/headrace && /opt/headrace/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/headrace /opt/headrace
RUN useradd --create-home headrace && install --directory --owner headrace /cache
USER headrace
# Hub files and packed weights both go under XDG_CACHE_HOME.
ENV PATH=/opt/headrace/bin:$PATH XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["headrace"]
CMD ["--help"]
