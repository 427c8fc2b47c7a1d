"""Stock configs with narrow models, which train for six steps on the toy pictures."""

from real_projects import change, dictionaries, shrink_pictures

CLASSES = ("red cell", "green cell", "blue cell")
RESNET = {
    "model.backbone.depth": 18,
    "model.backbone.base_channels": 8,
    "model.backbone.stem_channels": 8,
}
PYRAMID = RESNET | {
    "model.neck.in_channels": [8, 16, 32, 64],
    "model.neck.out_channels": 16,
    "model.**.feat_channels": 16,
    "model.**.score_thr": 0.001,
}
TWO_STAGES = PYRAMID | {
    "model.rpn_head.in_channels": 16,
    "model.roi_head.**.in_channels": 16,
    "model.roi_head.**.out_channels": 16,
    "model.roi_head.bbox_head.fc_out_channels": 32,
    "model.train_cfg.**.num": 32,
    "model.**.max_per_img": 50,
}
MASKS = TWO_STAGES | {"model.roi_head.mask_head.conv_out_channels": 16}
ONE_STAGE = PYRAMID | {"model.bbox_head.in_channels": 16}
VOC = ONE_STAGE | {"**.times": 1}
PROPOSALS = RESNET | {
    "model.neck.in_channels": [8, 16, 32, 64],
    "model.neck.out_channels": 16,
    "model.rpn_head.in_channels": 16,
    "model.rpn_head.feat_channels": 16,
    "model.**.max_per_img": 100,
}
# After twelve small batches, the usual statistics blow the boxes up.
QUICK_NORM = {"type": "BN", "momentum": 0.9, "eps": 1.0}
YOLOX = {
    "model.**.widen_factor": 0.125,
    "model.neck.in_channels": [32, 64, 128],
    "model.neck.out_channels": 32,
    "model.bbox_head.in_channels": 32,
    "model.bbox_head.feat_channels": 32,
    "model.test_cfg.score_thr": 1e-6,
    **{
        f"model.{part}.norm_cfg": QUICK_NORM
        for part in ("backbone", "neck", "bbox_head")
    },
    "**.img_scale": (96, 96),
    "**.border": (-48, -48),
    "**.num_last_epochs": 1,
}
DETR = RESNET | {
    "model.**.feedforward_channels": 32,
    "model.**.num_layers": 1,
}
DETECTORS = {
    "mmcv": {
        "faster_rcnn": ("faster_rcnn/faster_rcnn_r50_fpn_1x_coco.py", TWO_STAGES),
        "mask_rcnn": ("mask_rcnn/mask_rcnn_r50_fpn_1x_coco.py", MASKS),
        "rpn": ("rpn/rpn_r50_fpn_1x_coco.py", PROPOSALS),
        "voc": ("pascal_voc/retinanet_r50_fpn_1x_voc0712.py", VOC),
        "retinanet": ("retinanet/retinanet_r50_fpn_1x_coco.py", ONE_STAGE),
        "yolox": (
            "yolox/yolox_s_8x8_300e_coco.py",
            YOLOX
            | {
                "model.input_size": (96, 96),
                "model.random_size_range": (2, 4),
                "model.random_size_interval": 2,
                "runner.max_epochs": 4,
                "lr_config.warmup_iters": 1,
                "evaluation.interval": 2,
                "evaluation.dynamic_intervals": [(3, 1)],
            },
        ),
        "detr": (
            "detr/detr_r50_8x2_150e_coco.py",
            DETR | {"model.bbox_head.in_channels": 64},
        ),
    },
    "mmengine": {
        "faster_rcnn": ("faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", TWO_STAGES),
        "mask_rcnn": ("mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", MASKS),
        "rpn": ("rpn/rpn_r50_fpn_1x_coco.py", PROPOSALS),
        "voc": ("pascal_voc/retinanet_r50_fpn_1x_voc0712.py", VOC),
        "retinanet": ("retinanet/retinanet_r50_fpn_1x_coco.py", ONE_STAGE),
        "yolox": (
            "yolox/yolox_s_8xb8-300e_coco.py",
            YOLOX
            | {
                "**.scale": (96, 96),
                "model.**.random_size_range": (64, 128),
                "model.**.interval": 2,
                "train_cfg.max_epochs": 4,
                "train_cfg.val_interval": 2,
                "train_cfg.dynamic_intervals": [(4, 1)],
                "param_scheduler.0.end": 1,
                "param_scheduler.1.begin": 1,
                "param_scheduler.1.T_max": 2,
                "param_scheduler.1.end": 3,
                "param_scheduler.2.begin": 3,
                "param_scheduler.2.end": 4,
            },
        ),
        "detr": (
            "detr/detr_r50_8xb2-150e_coco.py",
            DETR | {"model.neck.in_channels": [64]},
        ),
    },
}


def detector(project, name):
    path, changes = DETECTORS["mmengine" if project.is_engine else "mmcv"][name]
    config = project.stock(path)
    shrink_pictures(config)
    names = (
        {"metainfo": {"classes": CLASSES}}
        if project.is_engine
        else {"classes": CLASSES}
    )
    for part in dictionaries(config):
        part.update(names if part.get("type") == "CocoDataset" else {})
        part.update({"warmup_iters": 4} if part.get("warmup_iters") == 500 else {})
        part.update({"end": 4} if part.get("end") == 500 else {})
    length = "train_cfg.max_epochs" if project.is_engine else "runner.max_epochs"
    saving = "default_hooks.checkpoint" if project.is_engine else "checkpoint_config"
    usual = {length: 2, f"{saving}.interval": 1}
    if name not in ("rpn", "voc"):
        usual["model.**.num_classes"] = 3
    return change(config, usual | changes)


def segmentor(project):
    config = project.stock("pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py")
    shrink_pictures(config)
    for role in ("train", "val", "test"):
        config[f"{role}_dataloader"]["dataset"] |= {
            "type": "BaseSegDataset",
            "data_root": "data",
            "data_prefix": {"img_path": "images", "seg_map_path": "marks"},
            "metainfo": {"classes": ("rest", *CLASSES), "palette": [[0, 0, 9]] * 4},
        }
    changes = {
        "model.decode_head.in_channels": 64,
        "model.auxiliary_head.in_channels": 32,
        "model.**.channels": 8,
        "model.**.num_classes": 4,
        "train_cfg.max_iters": 6,
        "train_cfg.val_interval": 3,
        "param_scheduler.0.end": 6,
        "default_hooks.checkpoint.interval": 3,
    }
    return change(config, RESNET | changes)


def on_toy_folders(config):
    for role in ("train", "val", "test"):
        loader = config[f"{role}_dataloader"]
        folder = {"type": "CustomDataset", "data_root": "data/classes"}
        loader["dataset"] = folder | {"pipeline": loader["dataset"]["pipeline"]}
    small = {"**.scale": 48, "**.crop_size": 48, "train_cfg.max_epochs": 3}
    return change(config, small | {"**.num_classes": 3, "**.topk": (1,)})


def transformer(project):
    path = "mae/benchmarks/vit-base-p16_8xb128-coslr-100e_in1k.py"
    sizes = {
        "embed_dims": 8,
        "num_layers": 2,
        "num_heads": 2,
        "feedforward_channels": 8,
    }
    changes = {
        "model.backbone.arch": sizes,
        "model.backbone.img_size": 48,
        "model.head.in_channels": 8,
        "param_scheduler.0.end": 1,
        "param_scheduler.1.begin": 1,
    }
    return change(on_toy_folders(project.stock(path)), changes)


def old_classifier(project):
    config = project.stock("resnet/resnet18_8xb32_in1k.py")
    for role in ("train", "val", "test"):
        folder = {"type": "CustomDataset", "data_prefix": "data/classes"}
        config["data"][role] = folder | {"pipeline": config["data"][role]["pipeline"]}
    cooling = {"cool_down_time": 2, "min_lr": 0.01}
    changes = {
        "model.head.in_channels": 64,
        "model.head.num_classes": 3,
        "model.head.topk": (1,),
        "runner.max_epochs": 3,
        "log_config.interval": 1,
        "evaluation.metric_options": {"topk": (1,)},
        "sampler": {"type": "RepeatAugSampler", "selected_round": 0},
        "lr_config": {"policy": "CosineAnnealingCooldown"} | cooling,
        "custom_imports": {"imports": ["mine"]},
        "custom_hooks": [{"type": "Counting"}, {"type": "PreciseBNHook"}],
    }
    return change(config, RESNET | changes)


def classifier(project):
    """With Mixup in the model, `OneCycleLR`, and an average of the weights."""
    config = on_toy_folders(project.stock("resnet/resnet50_8xb32-mixup_in1k.py"))
    cycle = {"type": "OneCycleLR", "eta_max": 0.01, "by_epoch": False}
    changes = {
        "model.head.in_channels": 64,
        "param_scheduler": [cycle],
        "custom_hooks": [
            {"type": "EMAHook", "ema_type": "MomentumAnnealingEMA", "gamma": 2}
        ],
    }
    return change(config, RESNET | changes)


def restorer(project):
    config = project.stock("restorers/srresnet_srgan/srgan_x4c64b16_g1_1000k_div2k.py")
    folders = {
        "type": "SRFolderDataset",
        "lq_folder": "data/small",
        "gt_folder": "data/large",
    }
    config["data"]["train"] = config["data"]["train"]["dataset"]
    del config["data"]["train"]["ann_file"]
    for role in ("train", "val", "test"):
        config["data"][role] |= folders
    changes = {
        "model.perceptual_loss": None,
        "model.**.mid_channels": 4,
        "model.generator.num_blocks": 1,
        "test_cfg": {"metrics": ["PSNR"], "crop_border": 4},
        "data.train_dataloader.persistent_workers": False,
        "data.val_dataloader.persistent_workers": False,
        "total_iters": 6,
        "lr_config.step": [3],
        "checkpoint_config.interval": 3,
        "evaluation": {"interval": 3},
        "log_config.interval": 3,
        "log_config.hooks": [{"type": "TextLoggerHook", "by_epoch": False}],
    }
    return change(config, changes)
