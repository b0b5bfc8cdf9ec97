"""A Keras model trains, predicts and saves under `scalify_keras`, and `explain` knows its names."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from support import error, normal

import jax_scalify as jsa

pytestmark = pytest.mark.brisk

X = np.asarray(normal(0, 256, 16))
Y = X[:, :4].argmax(1)


def build(optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(32, name="up"),
        keras.layers.BatchNormalization(momentum=0.5),
        keras.layers.ReLU(),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(4, name="head"),
    ]
    model = keras.Sequential([keras.Input((16,)), *layers], name="net")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    return model


def storages(model):
    variables = [x for x in (*model.trainable_variables, *model.optimizer.variables) if x.shape]
    return {jax.tree.leaves(x.stored)[0].dtype.name if hasattr(x, "stored") else x.dtype for x in variables}


def fit(model, epochs=3, **options):
    return model.fit(X, Y, batch_size=64, epochs=epochs, shuffle=False, verbose=0, **options).history


def test_fit_evaluate_predict_and_save(tmp_path):
    plain, model = build(keras.optimizers.Adam(1e-2)), jsa.nn.scalify_keras(build(keras.optimizers.Adam(1e-2)))
    seen = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(storages(model)))
    wanted, history = fit(plain), fit(model, callbacks=[watch], validation_data=(X, Y))
    assert history["loss"] == pytest.approx(wanted["loss"], rel=0.03)
    assert seen == [{"float16"}] * 3 and storages(model) == {"float16"}

    logits = model.predict(X, verbose=0)
    assert isinstance(logits, np.ndarray) and 0.005 < error(logits, model(X)) < 0.1  # FP8, and float32
    assert model.evaluate(X, Y, verbose=0)[1] == pytest.approx(np.mean(logits.argmax(1) == Y), abs=0.01)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for own, other in ((model.weights, loaded.weights), (model.optimizer.variables, loaded.optimizer.variables)):
        assert all(np.array_equal(a.numpy(), b.numpy()) for a, b in zip(own, other, strict=True))
    model.set_weights(plain.get_weights())
    assert storages(model) == {"float16"} and 0 < error(model.get_weights(), plain.get_weights()) < 1e-3


OPTIMIZERS = {
    "SGD": lambda: keras.optimizers.SGD(0.1, momentum=0.9, clipnorm=1.0),
    "AdamW": lambda: keras.optimizers.AdamW(1e-2, amsgrad=True, use_ema=True),
    "Adamax": lambda: keras.optimizers.Adamax(1e-2),
    "RMSprop": lambda: keras.optimizers.RMSprop(1e-2, centered=True),
    "Adafactor": lambda: keras.optimizers.Adafactor(1e-2),
    "accumulated": lambda: keras.optimizers.Adam(1e-2, gradient_accumulation_steps=2),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(1e-2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_follows_float32_in_several_steps_at_once(name):
    plain, model = (build(OPTIMIZERS[name](), steps_per_execution=2) for _ in range(2))
    jsa.nn.scalify_keras(model, recipe=None)
    assert fit(model)["loss"] == pytest.approx(fit(plain)["loss"], rel=0.01)
    assert storages(model) == ({"float16", "float32"} if name == "Adafactor" else {"float16"})
    assert all(x.stored.data.dtype == jnp.float16 for x in model.trainable_variables)


@pytest.mark.slow
def test_a_model_that_is_built_later_with_callbacks_that_write_weights(tmp_path):
    model = keras.Sequential([keras.layers.Dense(32, "relu", name="up"), keras.layers.Dense(4, "softmax", name="head")])
    jsa.nn.scalify_keras(model, "bfloat16", exclude="head/bias").compile("adam", "sparse_categorical_crossentropy")
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "best.weights.h5", save_weights_only=True, save_freq=3),
        keras.callbacks.EarlyStopping("loss", restore_best_weights=True),
        keras.callbacks.LearningRateScheduler(lambda epoch: 1e-2),
    ]
    losses = fit(model, callbacks=callbacks)["loss"]
    assert losses[-1] < 0.7 * losses[0] and np.isfinite(model.train_on_batch(X[:64], Y[:64]))
    model.load_weights(tmp_path / "best.weights.h5")
    assert storages(model) == {"bfloat16", "float32"} and not hasattr(model.get_layer("head").bias, "stored")

    jsa.nn.scalify_keras(model, recipe=None)
    model.get_layer("up").trainable = False
    model.compile("adam", "sparse_categorical_crossentropy")
    frozen = model.get_layer("up").kernel.numpy()
    fit(model, 1)
    assert np.array_equal(model.get_layer("up").kernel.numpy(), frozen) and storages(model) == {"float16"}


@pytest.mark.slow
def test_data_parallel():
    wanted = fit(build())["loss"]
    with keras.distribution.DataParallel(devices=jax.devices()).scope():
        model = jsa.nn.scalify_keras(build())
        assert fit(model)["loss"] == pytest.approx(wanted, rel=0.03)
        assert model.predict(X, verbose=0).shape == (256, 4) and storages(model) == {"float16"}


def test_explain_gives_the_names_of_variables_and_the_users_line():
    model = build()
    trainable, others = (
        [x.value for x in group] for group in (model.trainable_variables, model.non_trainable_variables)
    )

    def forward(trainable, x):
        return model.stateless_call(trainable, others, x)[0]

    for fun, args in [(forward, (trainable, X)), (model.stateless_call, (trainable, others, X)), (model, (X,))]:
        operations = jsa.fp8.explain(fun)(*args)
        assert [op.paths for op in operations] == [("net/up/kernel",), ("net/head/kernel",)]
        assert {op.source.rpartition(":")[0] for op in operations} == {__file__}
    for selector in ("head/kernel", "4"):
        found = jsa.fp8.explain(forward, jsa.fp8.Recipe(exclude=selector))(trainable, X)
        assert [op.converted for op in found] == [True, False]


def test_bad_input_names_its_remedy():
    for kind, message, args, options in [
        (TypeError, "takes a keras.Model", [jsa.nn.Dropout(0.1)], {}),
        (ValueError, "need 16 bits", [build(), jnp.float8_e4m3fn], {}),
        (ValueError, "history of delayed scaling", [build()], {"recipe": "delayed"}),
        (TypeError, "paths of variables", [build()], {"exclude": [3]}),
    ]:
        with pytest.raises(kind, match=message):
            jsa.nn.scalify_keras(*args, **options)
