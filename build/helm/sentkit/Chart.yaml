apiVersion: v2
name: sentkit
description: A packaged sentkit model on NVIDIA Triton
version: 0.3.0
kubeVersion: ">=1.27.0-0"
