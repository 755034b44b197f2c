"""The container's health check: exits 0 if the server on this machine's OWLBENCH_HEALTH_PORT is serving."""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2


def is_serving(port: int) -> bool:
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        health_check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
            "/grpc.health.v1.Health/Check"
        )
        try:
            reply = health_pb2.HealthCheckResponse.FromString(health_check(b"", timeout=5))
        except grpc.RpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)


if __name__ == "__main__":
    sys.exit(0 if is_serving(int(os.environ["OWLBENCH_HEALTH_PORT"])) else 1)
